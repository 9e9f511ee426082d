"""Installs Baton into an empty environment, with no download and no second copy of its dependencies."""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def unoptimized_build(folder):
    """The variables with which the kernels are compiled without optimization, which takes a fraction of the time."""
    compiler = folder / "compiler"
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    return os.environ | {"CC": str(compiler), "CXX": str(compiler)}


def install(source, folder, variables):
    """Makes an environment that holds Baton and only the packages that it declares. Returns its site-packages.

    Those packages are links into the environment that runs the tests, so an undeclared one fails to import.
    """
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("platlib", "venv", {"platbase": folder}))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", source], check=True, env=variables, cwd=folder)
    (installed,) = metadata.distributions(path=[str(site)])
    for dependency in _dependencies_of(installed):
        _link(dependency, site)
    return site


def _dependencies_of(root):
    """All the distributions that pip would install with this one. Each must have a version that is allowed."""
    found, visited, pending = {}, set(), [(root, "")]
    while pending:
        distribution, extra = pending.pop()
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            name = canonicalize_name(requirement.name)
            found[name] = metadata.distribution(name)
            assert requirement.specifier.contains(found[name].version, prereleases=True), requirement
            for wanted in ("", *requirement.extras):
                if (name, wanted) not in visited:
                    visited.add((name, wanted))
                    pending.append((found[name], wanted))
    return found.values()


def _link(distribution, site):
    """A regular package is linked whole. Other files are linked singly, since distributions may share their folder."""
    files = [file.parts for file in distribution.files if file.parts[0] != ".."]
    packages = {parts[:-1] for parts in files if parts[-1] == "__init__.py"}
    outermost = {next((parts[:n] for n in range(1, len(parts)) if parts[:n] in packages), parts) for parts in files}
    for parts in outermost:
        link = site.joinpath(*parts)
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(distribution.locate_file(Path(*parts)))
