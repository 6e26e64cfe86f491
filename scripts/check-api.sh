#!/usr/bin/env bash
# Fails if proto/ breaks a client, a peer or stored data of the baseline, proto/baseline.binpb. That is a
# committed image, so the check needs no history. With --accept it moves the baseline to proto/ as it is.
. "$(dirname "$0")/lib.sh"
cd "$repo"
buf=$repo/build/tools/buf
baseline=$repo/proto/baseline.binpb

if [ "${1:-}" = --accept ]; then
  exec "$buf" build proto --exclude-source-info --output "$baseline"
fi
breaking() { "$buf" breaking proto --against "$baseline" --exclude-imports; }
breaking || die "that breaks the API; if it is meant to, run \`make api-baseline\` and say why in the commit"

# A check that compared nothing would pass too. So take a field out of a copy of each API.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R buf.yaml proto third_party "$copy"
cd "$copy"
sed -i '/^message CreateSandboxRequest {/,/^}/{/ persistent = /d}' proto/firebreak/v1/*.proto
sed -i '/^message RenewCertificateRequest {/,/^}/{/ request = /d}' proto/firebreak/mesh/v1/*.proto
if said=$(breaking) || [ "$(grep -c 'on message "\(CreateSandbox\|RenewCertificate\)Request" was deleted' <<<"$said")" != 2 ]; then
  die "buf breaking did not notice that two fields were removed: $said"
fi
