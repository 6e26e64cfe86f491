#!/usr/bin/env bash
# Runs the conformance suite and some end-to-end tests on real Firecracker under its jailer: directly
# where KVM works, and otherwise inside an emulated host that has KVM and no network.
# FIREBREAK_TEST_RUN picks other end-to-end tests, and FIREBREAK_TEST_DRIVER=qemu-kvm the other
# driver that needs KVM.
. "$(dirname "$0")/lib.sh"
cd "$repo"

PATH=$repo/libexec/firebreak:$PATH
if ! firecracker=$(command -v firecracker) || ! jailer=$(command -v jailer); then
  echo "SKIP: firecracker and jailer are not on PATH; set-up installs them only where KVM works"
  exit 0
fi

driver=${FIREBREAK_TEST_DRIVER:-firecracker}
tests='^(TestDemo|TestPromise19.*|TestAResetPutsBackMemoryAndDisk|TestAForkCrossesHostsAndARestartedNodeagentAdopts|TestARandomSequenceAgreesWithAModel'
tests+='|TestAForensicSnapshotIsTakenFrozen.*|TestEveryProgramIsReportedOnce.*)$'
work=$(mktemp -d /var/tmp/firebreak-nested.XXXXXX)
trap 'rm -rf "$work"' EXIT
payload=$work/disk/payload
mkdir -p "$payload"/{bin,libexec/firebreak} "$work"/disk/{upper,work,tmp}
step "Building the tests"
go test -c -o "$payload/conformance.test" ./services/nodeagent/machine
go test -c -o "$payload/e2e.test" ./test
cp bin/firebreak "$payload/bin"
cp -L "$firecracker" "$jailer" "$payload/libexec/firebreak"
cp -r --reflink=auto share "$payload"
cat >"$payload/run" <<EOF
#!/bin/sh
export FIREBREAK_TEST_PREFIX=\$(dirname "\$0") FIREBREAK_TEST_DRIVER=$driver TMPDIR=/var/tmp
"\$FIREBREAK_TEST_PREFIX/conformance.test" -test.v -test.timeout 40m -test.run TestConformance &&
  "\$FIREBREAK_TEST_PREFIX/e2e.test" -test.v -test.timeout 60m -test.run '${FIREBREAK_TEST_RUN:-$tests}'
EOF
chmod +x "$payload/run"

step "Trying KVM on this machine"
if [ -e /dev/kvm ] && as_root env PATH="$PATH" bin/firebreak doctor --json | grep "\"id\":\"$driver\",\"status\":\"ok\"" >/dev/null; then
  as_root env PATH="$PATH" "$payload/run"
  exit
fi

step "KVM does not work here; starting an emulated host that has it"
initramfs=$work/initramfs
mkdir -p "$initramfs"/{bin,modules}
cp /bin/busybox "$initramfs/bin"
kernel=$repo/build/image/kernel
release=$(ls "$kernel/lib/modules")
depmod -b "$kernel" "$release"
n=100
modprobe --config /dev/null -d "$kernel" -S "$release" --show-depends -a virtio_blk erofs overlay kvm_amd tun veth nf_tables nft_reject_inet |
  awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r module; do
  n=$((n + 1))
  xz -dc "$module" >"$initramfs/modules/$n.ko"
done
cat >"$initramfs/init" <<'EOF'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /dev /image /disk /new
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done
chown 0:104 /dev/kvm && chmod 660 /dev/kvm # As udev would.
mount -t erofs /dev/vda /image
mount -t ext4 -o noinit_itable,data=writeback /dev/vdb /disk
mount -t overlay -o lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work overlay /new
mkdir /new/disk
mount --bind /disk /new/disk
mount -t devtmpfs dev /new/dev
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 cgroup /new/sys/fs/cgroup
# One mount for the image and the data, so that the one can be linked into the other.
rm -r /new/var/tmp && ln -s /disk/tmp /new/var/tmp
exec switch_root /new /bin/sh -c 'PATH=/usr/sbin:/usr/bin /disk/payload/run; echo "tests exited with $?"; echo o >/proc/sysrq-trigger; sleep 60'
EOF
chmod +x "$initramfs/init"
(cd "$initramfs" && find . | cpio --quiet -o -H newc -R 0:0) >"$work/initramfs.cpio"
# The base image is the host's root too. lend adds a program of ours to it, with its libraries.
lend() {
  local name file
  name=$(basename "$1")
  for file in "$1" $(ldd "$1" | grep -o '/[^ ]*'); do
    install -D "$file" "$work/disk/upper/opt/lent/$(basename "$file")"
  done
  printf '#!/bin/sh\nexec /opt/lent/ld-linux-x86-64.so.2 --library-path /opt/lent /opt/lent/%s "$@"\n' "$name" |
    install -D /dev/stdin "$work/disk/upper/usr/sbin/$name"
}
lend /sbin/mkfs.ext4
if [ "$driver" = qemu-kvm ]; then
  lend "$(command -v qemu-system-x86_64)"
  install -D -t "$work/disk/upper/opt/share/qemu" /usr/share/qemu/{pvh.bin,kvmvapic.bin} /usr/share/seabios/bios-microvm.bin
fi
/sbin/mkfs.ext4 -q -d "$work/disk" "$work/disk.ext4" 16G >/dev/null

timeout 100m qemu-system-x86_64 -M q35 -accel tcg -cpu EPYC,+svm,+npt -smp 1 -m 6G \
  -nodefaults -nic none -display none -no-reboot -serial stdio \
  -kernel share/firebreak/images/base/vmlinux -initrd "$work/initramfs.cpio" \
  -append "console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off clearcpuid=cx16 no_timer_check tsc=reliable" \
  -drive if=virtio,format=raw,readonly=on,file=share/firebreak/images/base/root.erofs \
  -drive if=virtio,format=raw,cache=unsafe,file="$work/disk.ext4" \
  </dev/null 2> >(grep -v "TCG doesn't support" >&2) | tee "$work/console" | grep --line-buffered -v '^=== '
grep -q 'tests exited with 0' "$work/console" || die "the tests failed on $driver"
