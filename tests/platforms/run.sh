#!/usr/bin/env bash
# Runs tests on the platforms that install.sh has put in the folder $1: all of them, or with
# "quick" as $2, a few. $PYTHON is this machine's own.
set -euo pipefail
bin=$1/bin
exchange=$(mktemp -d)
trap 'rm -rf "$exchange"' EXIT

# wine needs pipes for its standard streams.
on() { true | PYTHONPATH=$PWD/src "$bin/python-$1" -m pytest -q -p no:cacheprovider "${@:2}" 2>&1 | cat; }
short=(tests/platforms/test_platform.py --exchange="$exchange")
own() { $PYTHON -m pytest -q "${short[@]}" -k other_platforms; }

own
if [ "${2:-}" = quick ]; then
    on arm "${short[@]}" -k "not elementwise and not command" &
    on windows "${short[@]}"
    wait $!
else
    # LLVM is some twenty times slower under qemu, so Arm leaves out the largest files of tests.
    kernels=(tests/backends/cpu/test_{arithmetic,packed_weights,sorting}.py -k "not registers and not other_processors")
    on arm "${short[@]}" tests/backends/cpu/runtime tests/serving/test_{cache,saving}.py tests/cli/test_commands.py &
    on arm-i8mm "${short[@]}" "${kernels[@]}"
    wait $!
    on windows "${short[@]}" --ignore=tests/cli/test_generate.py tests/{backends/cpu,cache,cli,formats,serving}
    $PYTHON -m pytest -q -m models tests/platforms/test_wheel_on_windows.py --windows="$bin/python-windows"
fi
own
