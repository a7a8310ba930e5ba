"""Stands in for matplotlib, so that the example needs no plotting library."""

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"]


def draw(points, path):
    """Amplitude against frequency, in a colour for each damping. `points` are pairs of row and amplitude."""
    widest = max(float(row["frequency"]) for row, _ in points)
    highest = max(amplitude for _, amplitude in points)
    parts = [
        '<path d="M60 20V360H620" fill="none" stroke="black"/>',
        f'<text x="340" y="390" text-anchor="middle">frequency, 0 to {widest:g}</text>',
        f'<text transform="translate(45 190) rotate(-90)" text-anchor="middle">'
        f"amplitude, 0 to {highest:.1f}</text>",
    ]
    for number, damping in enumerate(sorted({float(row["damping"]) for row, _ in points})):
        colour = COLOURS[number % len(COLOURS)]
        parts.append(f'<text x="500" y="{40 + 20 * number}" fill="{colour}">damping {damping:g}</text>')
        for row, amplitude in points:
            if float(row["damping"]) == damping:
                x, y = 60 + 560 * float(row["frequency"]) / widest, 360 - 340 * amplitude / highest
                parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>')
    opening = '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="400" font-family="sans-serif">'
    path.write_text("\n".join([opening, *parts, "</svg>\n"]))
