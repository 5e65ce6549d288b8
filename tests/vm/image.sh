#!/usr/bin/env bash
# Makes $1/initramfs from what install.sh put in $1, the static guest $2, and the tests' app $3.
set -euo pipefail
image=$(mktemp -d)
trap 'rm -rf "$image"' EXIT
chmod 755 "$image"
mkdir -p "$image"/{bin,dev,etc,home/user,modules,proc,root,run,small,tmp}

cp "$1"/root/bin/busybox /bin/bash "$image"/bin
cp "$2" "$image"/bin/hatchway-guest
strip "$3" -o "$image"/bin/witness
ldd /bin/bash "$3" | grep -o '/[^ ]* (' | tr -d ' (' | sort -u | xargs cp --dereference --parents -t "$image"
for module in virtio{,_ring,_pci,_pci_legacy_dev,_pci_modern_dev} vsock{,_loopback} vmw_vsock_virtio_transport{,_common}; do
    cp "$(find "$1"/root/lib/modules -name "$module.ko")" "$image"/modules
done
cp "$(dirname "$0")"/init "$image"
printf 'root:x:0:0::/root:/bin/bash\nuser:x:1000:1000::/home/user:/bin/bash\n' >"$image"/etc/passwd
printf 'root:x:0:\nuser:x:1000:\nstaff:x:50:user\n' >"$image"/etc/group

busybox=$(realpath "$1"/root/bin/busybox)
(cd "$image" && find . | "$busybox" cpio -o -H newc -R 0:0 2>/dev/null) >"$1"/initramfs
