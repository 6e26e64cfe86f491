#!/usr/bin/env bash
# Writes the lab's container images as OCI layouts in share/firebreak/lab: shop, and unless FIREBREAK_SETUP=demo
# also nginx and postgres. Those two have Debian's programs and just the libraries that they load.
# FIREBREAK_DEBIAN_MIRROR is as for build-rootfs.sh.
. "$(dirname "$0")/lib.sh"
umask 022

images=$repo/share/firebreak/lab
files=$repo/test/testdata/images
mkdir -p "$images"
work=$(mktemp -d /var/tmp/firebreak-images.XXXXXX)
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
debian=$work/debian

# pack LAYER [OWNER PATH...] makes LAYER.tar of the directory LAYER. Only the named paths are not root's.
pack() {
  local layer=$1 owner=${2:-} flags=(--numeric-owner --sort=name --mtime=2025-01-01T00:00Z -C "$work/$1")
  printf './%s\n' "${@:3}" >"$work/owned"
  tar -cf "$work/$layer.tar" "${flags[@]}" --owner=0 --group=0 ${owner:+"--exclude-from=$work/owned"} .
  [ -z "$owner" ] || tar -rf "$work/$layer.tar" "${flags[@]}" --owner="$owner" --group="$owner" "${@:3}"
  zstd -qf "$work/$layer.tar"
}

# store LAYOUT FILE TYPE adds a blob, and prints its descriptor.
store() {
  local sum
  sum=$(digest "$2")
  cp "$2" "$1/blobs/sha256/$sum"
  printf '{"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%d}' "$3" "$sum" "$(stat -c %s "$2")"
}

# image NAME CONFIG LAYER... writes a layout.
image() {
  local out=$work/$1.oci layer layers=() ids=() IFS=,
  mkdir -p "$out/blobs/sha256"
  for layer in "${@:3}"; do
    layers+=("$(store "$out" "$work/$layer.tar.zst" layer.v1.tar+zstd)")
    ids+=("\"sha256:$(digest "$work/$layer.tar")\"")
  done
  printf '{"os":"linux","architecture":"amd64","config":{%s},"rootfs":{"type":"layers","diff_ids":[%s]}}' "$2" "${ids[*]}" >"$work/config"
  printf '{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json","config":%s,"layers":[%s]}' \
    "$(store "$out" "$work/config" config.v1+json)" "${layers[*]}" >"$work/manifest"
  printf '{"schemaVersion":2,"manifests":[%s]}' "$(store "$out" "$work/manifest" manifest.v1+json)" >"$out/index.json"
  printf '{"imageLayoutVersion":"1.0.0"}' >"$out/oci-layout"
  rm -rf "${images:?}/$1"
  mv "$out" "$images/$1"
}

# take LAYER PATH... copies Debian's files, and the libraries that they load, into a merged /usr.
take() {
  local layer=$work/$1 path library
  shift
  mkdir -p "$layer/usr/lib/x86_64-linux-gnu"
  for path in "$@"; do
    (cd "$debian" && cp -RL --parents "$path" "$layer")
    cmp -s -n 4 "$debian/$path" <(printf '\177ELF') 2>/dev/null || continue
    "$loader" --inhibit-cache --library-path "$debian/lib/x86_64-linux-gnu:$debian/usr/lib/x86_64-linux-gnu" --list "$debian/$path" >"$work/needs"
    while read -r library; do
      [ -e "$work/shell/usr/lib/x86_64-linux-gnu/${library##*/}" ] || cp -L "$library" "$layer/usr/lib/x86_64-linux-gnu/"
    done < <(sed -n 's/.* => \(.*\) (0x.*/\1/p' "$work/needs")
  done
}

go build -trimpath -buildvcs=false -ldflags='-s -w' -o "$repo/build/shop" "$repo/internal/lab/shop/program"
key=$(digest "$0" "$repo/build/shop")
if ! fresh shop-image "$key" || [ ! -d "$images/shop" ]; then
  install -D "$repo/build/shop" "$work/shop/shop"
  pack shop
  image shop '"User":"65532:65532","Entrypoint":["/shop"],"Cmd":["serve"],"ExposedPorts":{"8080/tcp":{}}' shop
  stamp shop-image "$key"
fi

mapfile -t inputs < <(find "$files" -type f | LC_ALL=C sort)
key=$(digest "$0" "${inputs[@]}")
if [ "${FIREBREAK_SETUP:-}" = demo ] || { fresh debian-images "$key" && [ -d "$images/nginx" ] && [ -d "$images/postgres" ]; }; then
  exit 0
fi
step "Assembling the lab's nginx and PostgreSQL images from Debian packages"
# Packages are only unpacked, so none of their scripts runs.
# shellcheck disable=SC2086 # The mirror is a list.
mmdebstrap --quiet --mode=chrootless --skip=check/chrootless --variant=extract --architectures=amd64 \
  --keyring=/usr/share/keyrings/debian-archive-keyring.gpg --include=bash,busybox,libc-bin,nginx,postgresql-15 \
  bookworm "$debian" ${FIREBREAK_DEBIAN_MIRROR:-}
loader=$debian/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2

mkdir -p "$work"/shell/{etc,root,run,var/log,usr/{bin,sbin,lib64,lib/x86_64-linux-gnu}}
install -d -m 1777 "$work/shell/tmp"
ln -s usr/bin usr/sbin usr/lib usr/lib64 "$work/shell"
take shell bin/bash bin/busybox
install "$loader" "$work/shell/usr/lib64"
for applet in $("$loader" --library-path "${loader%/*}" "$debian/bin/busybox" --list); do
  [ "$applet" = busybox ] || ln -s busybox "$work/shell/usr/bin/$applet"
done
printf '%s\n' root:x:0:0::/root:/bin/sh nginx:x:101:101::/nonexistent:/bin/false postgres:x:999:999::/var/lib/postgresql:/bin/sh >"$work/shell/etc/passwd"
printf '%s\n' root:x:0: nginx:x:101: postgres:x:999: >"$work/shell/etc/group"
pack shell
path=/usr/local/bin:/usr/sbin:/usr/bin

take nginx usr/sbin/nginx etc/nginx/mime.types
cp -R --no-preserve=mode "$files/nginx/." "$work/nginx"
mkdir -p "$work"/nginx/var/{lib,log}/nginx
ln -s /dev/stdout "$work/nginx/var/log/nginx/access.log"
ln -s /dev/stderr "$work/nginx/var/log/nginx/error.log"
pack nginx
image nginx '"Env":["PATH='$path'"],"Cmd":["nginx","-g","daemon off;"],"ExposedPorts":{"80/tcp":{}}' shell nginx

pg=usr/lib/postgresql/15
take postgres $pg/bin/{postgres,initdb,pg_ctl,psql,pg_isready} usr/bin/locale usr/share/postgresql/15/{extension,timezonesets,tsearch_data} usr/share/zoneinfo/UTC
(cd "$debian" && cp --parents $pg/lib/{plpgsql,dict_snowball}.so usr/share/postgresql/15/*.* "$work/postgres")
install -D "$files/postgres/usr/local/bin/entrypoint" "$work/postgres/usr/local/bin/entrypoint"
mkdir -p "$work"/postgres/{docker-entrypoint-initdb.d,var/run/postgresql,var/lib/postgresql}
# initdb would take most of an emulated replica's start, so the image has a cluster already.
mkdir -p "$work/chroot/dev"
cp -a "$work"/{shell,postgres}/. "$work/chroot"
install -m 666 /dev/null "$work/chroot/dev/null"
install -d -m 777 "$work"/chroot/{dev/shm,made}
status=0
as_root env -i PATH=/usr/sbin:/usr/bin TZ=UTC chroot --userspec=999:999 "$work/chroot" \
  /$pg/bin/initdb --no-sync --locale=C --encoding=UTF8 --auth=trust --wal-segsize=1 /made/data >"$work/initdb.log" 2>&1 || status=$?
as_root chown -hR "$(id -u)" "$work/chroot"
[ $status = 0 ] || die "initdb failed: $(cat "$work/initdb.log")"
mv "$work/chroot/made/data" "$work/postgres/var/lib/postgresql"
pack postgres 999 var/run/postgresql var/lib/postgresql
image postgres '"User":"postgres","Env":["PATH='$path:/$pg'/bin","PGDATA=/var/lib/postgresql/data","TZ=UTC"],"WorkingDir":"/var/lib/postgresql",
  "Entrypoint":["entrypoint"],"Cmd":["postgres"],"ExposedPorts":{"5432/tcp":{}}' shell postgres
stamp debian-images "$key"
