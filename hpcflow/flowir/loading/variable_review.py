"""What can be said of variables only once every component has been built."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from hpcflow.flowir.loading.variables import Scope, Scopes, Unresolved
from hpcflow.util.errors import did_you_mean


def review_user_values(scopes: Scopes) -> None:
    """Tell the user of values that do not reach all that they seem to."""
    document, findings = scopes.document, scopes.findings
    layers = (document.defaults, document.platform)
    known = {
        name for layer in layers for names in (layer.everywhere, *layer.stages.values()) for name in names
    }
    known.update(name for draft in document.drafts for name in draft.variables)
    for definitions in (scopes.user.everywhere, *scopes.user.stages.values()):
        for name, (_, where) in definitions.items():
            if name in scopes.package.read:
                findings.warn(
                    where,
                    f"your value of {name!r} does not reach the global variables and environments that "
                    "use it: as in ST4SD, they keep the package's value. Set those variables too.",
                )
            elif where + name in scopes.used or document.interface or name == "stage-name":
                continue
            elif name not in known and where == "--set":
                findings.error(where, f"the workflow has no variable {name!r}.", did_you_mean(name, known))
            else:
                advice = "" if name in known else did_you_mean(name, known)
                findings.warn(where, f"no component reads this value of {name!r}. {advice}".rstrip())


def resolve_unused(components: Iterable[Scope]) -> None:
    """Every variable that a component can see must have a value there, whether it uses it or not."""
    left_open: dict[Scope, list[str]] = {}
    for component in dict.fromkeys(components):
        for scope in component.chain():
            if scope not in left_open:
                left_open[scope] = [name for name in scope.definitions if _is_open(scope, name)]
            for name in left_open[scope]:
                with suppress(Unresolved):
                    component.value(name, scope.definitions[name].where)


def _is_open(scope: Scope, name: str) -> bool:
    with suppress(Unresolved):
        return "%(" in scope.definitions[name].value and scope.leaves_open(
            name, scope.definitions[name].where
        )
    return False
