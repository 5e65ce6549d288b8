#!/usr/bin/env bash
# Unpacks QEMU, a kernel and busybox into the folder $1, and builds the VSOCK device there. It needs Debian 12 on x86-64,
# and changes nothing outside that folder.
set -euo pipefail
mkdir -p "$1"/apt/{lists,archives}/partial "$1"/root
cd "$1"

# Debian 12's own QEMU is too old for this device.
mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' | awk '$1 == "bookworm" && !n++ { print $2 }')
for suite in bookworm bookworm-backports; do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
done >apt/sources.list
own=(-o "Dir::Etc::SourceList=$PWD/apt/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$PWD/apt/lists"
    -o "Dir::Cache=$PWD/apt" -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)" -qq)
apt-get "${own[@]}" update
apt-get "${own[@]}" install --download-only --reinstall --no-install-recommends -t bookworm-backports \
    qemu-system-{x86,common,data} seabios
kernel=$(apt-cache "${own[@]}" depends linux-image-cloud-amd64/bookworm | grep -o 'linux-image-[0-9].*')
(cd apt/archives && apt-get "${own[@]}" download "$kernel" busybox-static/bookworm)
for package in apt/archives/*.deb; do
    dpkg-deb --extract "$package" root
done
rm -r apt

cargo install --quiet --locked --root tools vhost-device-vsock --version 0.3.0
cp root/boot/vmlinuz-* kernel
