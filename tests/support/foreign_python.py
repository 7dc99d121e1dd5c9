"""Another system's Python, from conda-forge, and wheels for it."""

import subprocess
import sys


def create(prefix, platform):
    command = "micromamba", "create", "-yq", "-p", prefix, "--platform", platform, "-c", "conda-forge", "python=3.12"
    subprocess.run(command, check=True, stdout=sys.stderr)


def install(packages, platforms, *requirements):
    options = [*(f"--platform={each}" for each in platforms), "--python-version=3.12", "--only-binary=:all:"]
    pip = sys.executable, "-m", "pip", "install", "-qU", "--no-compile"
    subprocess.run([*pip, *options, "--target", packages, *requirements], check=True, stdout=sys.stderr)
