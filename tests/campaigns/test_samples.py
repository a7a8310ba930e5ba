from cluster import installed, require
from packages import use_quick_site


def test_new_samples_run_only_their_own_tasks_and_the_table(anywhere, copy_example, full_size):
    require(installed("modulecmd"), "this test needs the package environment-modules")
    user = anywhere
    copy_example("samples")
    user.env["MODULEPATH"] = str(user.folder / "modules")
    if not full_size:
        use_quick_site(user, idle=1)
    first, then = (100, 120) if full_size else (10, 12)
    user.run("./prepare", first)
    user.submit("pipeline.py")
    before = user.tasks()
    published = {path: path.stat().st_ino for path in user.folder.glob("results/contigs/*")}
    assert len(published) == first

    user.run("./prepare", then)
    user.hpcflow("resume", user.instance, "--update")
    ran = {name for name, task in user.tasks().items() if task != before.get(name)}
    new = [f"s{number:03}" for number in range(first + 1, then + 1)]
    own = {f"main.{step}-{sample}" for sample in new for step in ("trim", "assemble", "measure")}
    assert ran == {"main", "main.Table", *own}
    assert all(path.stat().st_ino == inode for path, inode in published.items())
    table = (user.folder / "results/samples.tsv").read_text().splitlines()
    assert [row.split()[0] for row in table] == [f"s{number:03}" for number in range(1, then + 1)]
    assert "AGATCGGAAGAGC" not in (user.folder / f"results/contigs/{new[-1]}.fasta").read_text()
