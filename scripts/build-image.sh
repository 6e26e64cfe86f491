#!/usr/bin/env bash
# Assembles share/firebreak/images/base from the root image, the kernel package and the guest agent.
# Each part is rebuilt only when what it is made from has changed.
. "$(dirname "$0")/lib.sh"

parts=$repo/build/image
image=$repo/share/firebreak/images/base
mkdir -p "$parts" "$image"

# extract_elf writes the ELF kernel inside a bzImage, which is what both VMMs boot.
extract_elf() {
  local sectors offset length
  sectors=$(od -An -tu1 -j $((0x1f1)) -N1 "$1")
  read -r offset length < <(od -An -tu4 -j $((0x248)) -N8 "$1")
  # The payload's last four bytes are its unpacked size, not part of the stream.
  dd if="$1" iflag=skip_bytes,count_bytes skip=$(((sectors + 1) * 512 + offset)) count=$((length - 4)) \
    bs=1M status=none | zstd -dq
}

# publish moves a finished file into the image. Running VMs hold hard links to the old one, so
# a file is never rewritten in place.
publish() {
  chmod 644 "$1"
  mv -f "$1" "$image/$2"
  digest "$image/$2" >"$parts/$2.sha256"
}

key=$(digest "$repo/scripts/build-rootfs.sh")
if ! fresh rootfs "$key" || [ ! -f "$image/root.erofs" ] || [ ! -f "$image/vmlinux" ]; then
  step "Building the base root image from Debian packages (a few minutes)"
  as_root env FIREBREAK_DEBIAN_MIRROR="${FIREBREAK_DEBIAN_MIRROR:-}" "$repo/scripts/build-rootfs.sh" "$parts"
  rm -rf "$parts/kernel"
  dpkg-deb -x "$parts/kernel.deb" "$parts/kernel"
  extract_elf "$parts"/kernel/boot/vmlinuz-* >"$parts/vmlinux"
  publish "$parts/vmlinux" vmlinux
  publish "$parts/root.erofs" root.erofs
  stamp rootfs "$key"
fi

key=$(digest "$0" "$repo/build/firebreak-guest" "$parts/vmlinux.sha256")
if ! fresh initramfs "$key" || [ ! -f "$image/initramfs.cpio" ]; then
  step "Packing the guest agent into the initramfs"
  tree=$parts/initramfs
  rm -rf "$tree"
  mkdir -p "$tree/modules"
  install -m 755 "$repo/build/firebreak-guest" "$tree/init"
  go -C "$repo" run -trimpath -buildvcs=false ./cmd/firebreak-guest/layout "$image/vmlinux" >"$tree/layout.json"
  # The agent loads modules in name order, so each comes after those it needs.
  n=10
  for module in virtio_mmio virtio_blk failover net_failover virtio_net libcrc32c erofs overlay inet_diag tcp_diag; do
    n=$((n + 1))
    xz -dc "$(find "$parts/kernel" -name "$module.ko.xz")" >"$tree/modules/$n-$module.ko"
  done
  (cd "$tree" && find . | LC_ALL=C sort | cpio --quiet -o -H newc -R 0:0) >"$parts/initramfs.cpio"
  publish "$parts/initramfs.cpio" initramfs.cpio
  stamp initramfs "$key"
fi

printf '{"format": 1, "digest": "%s", "root": "%s"}\n' \
  "$(digest "$parts"/{vmlinux,initramfs.cpio,root.erofs}.sha256)" "$(cat "$parts/root.erofs.sha256")" >"$parts/image.json"
cmp -s "$parts/image.json" "$image/image.json" || install -m 644 "$parts/image.json" "$image/image.json"
