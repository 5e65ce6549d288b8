#!/usr/bin/env bash
# Packs the command $1 and the static guest $2 into a tarball and a .deb, in the folder $3.
set -euo pipefail
umask 022
deploy=$(dirname "$0")
version=$("$1" --version | cut -d' ' -f2)
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"
usr=$root/usr
mkdir -p "$3" "$usr"/share/{bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}

install -D --strip -t "$usr"/bin "$1" "$2"
"$1" completions bash >"$usr"/share/bash-completion/completions/hatchway
"$1" completions zsh >"$usr"/share/zsh/vendor-completions/_hatchway
"$1" completions fish >"$usr"/share/fish/vendor_completions.d/hatchway.fish
install -D -m 644 -t "$usr"/lib/systemd/system "$deploy"/systemd/*.service
install -D -m 644 "$deploy"/systemd/hatchway.sysusers "$usr"/lib/sysusers.d/hatchway.conf
install -D -m 644 -t "$usr"/share/doc/hatchway "$deploy"/../{README.md,CHANGELOG.md,LICENSE}
cp -r "$deploy"/../docs "$usr"/share/doc/hatchway
name=hatchway-$version-linux-$(uname -m)
tar --create --gzip --owner=0 --group=0 --transform="s|^usr|$name|" --file="$3/$name.tar.gz" --directory="$root" usr

mkdir "$root"/DEBIAN
glibc=$(readelf --version-info "$1" | grep -oP 'GLIBC_\K[0-9.]+' | sort -V | tail -1)
cat >"$root"/DEBIAN/control <<CONTROL
Package: hatchway
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: The Hatchway project
Depends: libc6 (>= $glibc), libgcc-s1
Recommends: ca-certificates
Section: net
Priority: optional
Description: data plane for sandboxes
 Binds every request and stream to one signed execution of a sandbox, and keeps
 connections open across moves.
CONTROL
# Nothing is started or restarted: the order of an upgrade is the operator's.
cat >"$root"/DEBIAN/postinst <<'SCRIPT'
#!/bin/sh
set -e
if [ -z "$DPKG_ROOT" ] && [ -d /run/systemd/system ]; then
    systemd-sysusers hatchway.conf
    systemctl daemon-reload
fi
SCRIPT
chmod 755 "$root"/DEBIAN/postinst
dpkg-deb --root-owner-group -Zgzip --build "$root" "$3"
