#!/usr/bin/env bash
# Installs Python for aarch64 under qemu, and for Windows under wine, into the folder $1.
# It needs x86-64 Debian, root for apt, micromamba, and a pip as $PIP. Each of the folder's
# bin/python-* then starts one of those Pythons.
set -euo pipefail
home=$1
packages=(numpy llvmlite onnx 'ml_dtypes<0.7' huggingface_hub platformdirs rich pytest
    hypothesis mpmath scipy)

if ! { command -v qemu-aarch64-static && [ -x /usr/lib/wine/wine64 ]; } > /dev/null; then
    apt-get update -qq
    apt-get install -qq --no-install-recommends qemu-user-static wine64 > /dev/null
fi
rm -rf "$home"
mkdir -p "$home/bin"

conda() { micromamba create --quiet --yes --channel conda-forge --platform "$1" --prefix "$2" "${@:3}"; }
wheels() { $PIP install --quiet --no-compile --python-version 3.12 --only-binary=:all: --target "$@"; }

conda linux-aarch64 "$home/arm" python=3.12 sysroot_linux-aarch64=2.28
wheels "$home/arm/lib/python3.12/site-packages" --platform manylinux2014_aarch64 \
    --platform=manylinux_2_{26,27,28}_aarch64 "${packages[@]}" typer

# LLVM names the processor from the sysroot's /proc/cpuinfo. Python takes the wrapper for itself,
# so that the processes which it starts are emulated too.
arm() {
    local name=$1 cpu=$2 part=$3 root=$home/root-$1
    mkdir -p "$root/proc"
    ln -s "$home"/arm/aarch64-conda-linux-gnu/sysroot/{lib,lib64,usr} "$root"
    printf 'processor\t: 0\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: %s\n' \
        "$part" > "$root/proc/cpuinfo"
    cat > "$home/bin/python-$name" <<END
#!/bin/sh
export PYTHONHOME="$home/arm" OPENBLAS_CORETYPE=ARMV8
exec qemu-aarch64-static -cpu $cpu -L "$root" -0 "\$0" "$home/arm/bin/python3.12" "\$@"
END
}
arm arm neoverse-n1 0xd0c
arm arm-i8mm max,sve=off,pauth-impdef=on 0xd40

conda win-64 "$home/windows" python=3.12
# Later versions of typer and tokenizers load extensions that need more than Debian's wine has.
wheels "$home/windows/Lib/site-packages" --no-deps --platform win_amd64 pip tokenizers==0.15.2
wheels "$home/windows/Lib/site-packages" --upgrade --platform win_amd64 "${packages[@]}" colorama \
    'typer==0.20.*'
# wine has no service behind this module, and Python would wait for one.
echo 'import sys; sys.modules["_wmi"] = None' > "$home/windows/Lib/site-packages/wine.pth"
cat > "$home/bin/python-windows" <<END
#!/bin/sh
export WINEPREFIX="$home/wine" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n"
export WINEPATH="Z:$home/windows/Library/bin"
exec /usr/lib/wine/wine64 "$home/windows/python.exe" "\$@"
END
chmod +x "$home"/bin/*
WINEPREFIX="$home/wine" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=" \
    /usr/lib/wine/wine64 winecfg -v win10
cp "$0" "$home/installed"
