#!/usr/bin/env bash
# Packs what set-up built as a Debian package. It needs neither root nor the network.
#
# Usage: build-deb.sh [OUT [PREFIX]]    writes OUT/firebreak.deb, from PREFIX's bin, share and libexec
#
# FIREBREAK_DEB_VERSION, FIREBREAK_DEB_MAINTAINER and FIREBREAK_DEB_LEVEL (xz's, from 0 to 9) replace the defaults.
. "$(dirname "$0")/lib.sh"
umask 022

out=${1:-$repo/build/deb}
prefix=${2:-$repo}
deploy=$repo/deploy
for part in bin/firebreak share/firebreak/images/base/image.json share/firebreak/lab/shop/index.json; do
  [ -f "$prefix/$part" ] || die "there is no $prefix/$part; run \`make setup\`"
done

# The commit's time, so that a later commit is an upgrade and one commit always gives the same package.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git -C "$repo" log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH
release=$(sed -n 's/^appVersion: //p' "$deploy/helm/firebreak/Chart.yaml")
version=${FIREBREAK_DEB_VERSION:-$release+$(date -ud "@$SOURCE_DATE_EPOCH" +%Y%m%d.%H%M%S)}
maintainer=${FIREBREAK_DEB_MAINTAINER:-Firebreak maintainers <maintainers@firebreak.invalid>}
dpkg --validate-version "$version" || die "FIREBREAK_DEB_VERSION must be a Debian version, such as 1.2.0"
[[ $maintainer =~ ^[^\<\>[:cntrl:]]+\ \<[^\<\>[:space:]]+\>$ ]] || die "FIREBREAK_DEB_MAINTAINER must be a name and an <address>"

mkdir -p "$out"
root=$(mktemp -d "$out/root.XXXXXX")
trap 'rm -rf "$root"' EXIT
share=$root/usr/share/firebreak doc=$root/usr/share/doc/firebreak
mkdir -p "$root"/{DEBIAN,etc/firebreak,var/lib/firebreak,usr/libexec/firebreak,lib/systemd/system,usr/lib/sysusers.d,usr/share/lintian/overrides} \
  "$share"/{images,lab} "$doc"

install -D "$prefix/bin/firebreak" "$root/usr/bin/firebreak"
# Set-up has Firecracker only where KVM works.
for program in firecracker jailer; do
  if [ -f "$prefix/libexec/firebreak/$program" ]; then install "$prefix/libexec/firebreak/$program" "$root/usr/libexec/firebreak"; fi
done
cp -RL "$prefix/share/firebreak/images/base" "$share/images"
# The demo's replica.
cp -RL "$prefix/share/firebreak/lab/shop" "$share/lab"
# Not in usr/share/doc, which minimal systems leave out.
cp -R "$deploy/examples" "$repo/docs" "$share"
if [ -d "$deploy/monitoring" ]; then
  mkdir "$share/monitoring"
  find "$deploy/monitoring" -maxdepth 1 -type f ! -name '*.go' -exec cp -t "$share/monitoring" {} +
fi
cp -R "$deploy"/systemd/firebreak@* "$root/lib/systemd/system"
cp "$deploy/systemd/sysusers.conf" "$root/usr/lib/sysusers.d/firebreak.conf"
cp "$deploy/debian/lintian-overrides" "$root/usr/share/lintian/overrides/firebreak"
cp "$deploy/debian/copyright" "$doc"
printf 'firebreak (%s) unstable; urgency=medium\n\n  * Built from source, whose history lists the changes.\n\n -- %s  %s\n' \
  "$version" "$maintainer" "$(date -Rud "@$SOURCE_DATE_EPOCH")" | gzip -9n >"$doc/changelog.gz"
chmod -R u=rwX,go=rX "$root"
find "$share" -type f -exec chmod 644 {} +

install "$deploy"/debian/{postinst,prerm,postrm} "$root/DEBIAN"
(cd "$root" && find lib usr -type f -print0 | LC_ALL=C sort -z | xargs -0 md5sum) >"$root/DEBIAN/md5sums"
control=$(<"$deploy/debian/control")
control=${control/@VERSION@/"$version"}
control=${control/@MAINTAINER@/"$maintainer"}
printf '%s\n' "${control/@SIZE@/"$(du -sk --apparent-size "$root" | cut -f1)"}" >"$root/DEBIAN/control"

level=${FIREBREAK_DEB_LEVEL:-3}
[[ $level =~ ^[0-9]$ ]] || die "FIREBREAK_DEB_LEVEL is $level; it must be from 0 to 9"
compression=(-Zxz "-z$level")
if [ "$level" = 0 ]; then compression=(-Znone); fi
step "Packing firebreak $version"
dpkg-deb --root-owner-group "${compression[@]}" --build "$root" "$out/firebreak.deb" >/dev/null
echo "$out/firebreak.deb"
