#!/bin/sh
# Runs first in every pod: prepare.sh ROLE [--host NAME]..., or prepare.sh host.
set -eu
umask 077
state=/var/lib/firebreak

# configure writes a service's configuration, with the address that its pod was given.
configure() {
  case $POD_IP in
  *:*) address="[$POD_IP]" ;;
  *) address=$POD_IP ;;
  esac
  sed "s/@POD_IP@/$address/g" "/etc/firebreak-chart/$1.yaml" >"/etc/firebreak/$1.yaml"
  chmod 644 "/etc/firebreak/$1.yaml"
}

has_certificate() {
  [ -s "$state/$1/ca.pem" ] && openssl x509 -checkend 60 -noout -in "$state/$1/identity.pem" >/dev/null 2>&1
}

role=$1
shift
if [ "$role" != host ]; then
  # Each pod is a member of the mesh under its own name, with a key that is nowhere else.
  configure "$role"
  exec firebreak cluster issue "$role" "$POD_NAME" --from /etc/firebreak-cluster --dir "$state/$role" "$@"
fi

configure nodeagent
configure proxy
chmod 700 "$state/nodeagent" "$state/proxy"
# The proxy takes over its whole directory when it gives up root, so nothing can be mounted there.
rm -rf "$state/proxy/secrets"
if [ -d /etc/firebreak-proxy ]; then
  mkdir "$state/proxy/secrets"
  find /etc/firebreak-proxy -mindepth 1 -maxdepth 1 ! -name '..*' -exec cp -L -t "$state/proxy/secrets" {} +
fi

# A host never has the CA's key, nor any token that would let in another. It keeps its certificates on its node.
if has_certificate nodeagent && has_certificate proxy; then exit 0; fi
echo "This host has no certificates that are valid. It waits for:"
echo "  firebreak node token NAME | kubectl exec -i -n $POD_NAMESPACE $POD_NAME -c prepare --" \
  "firebreak node join --nodeagent /etc/firebreak/nodeagent.yaml --proxy /etc/firebreak/proxy.yaml"
trap 'exit 1' TERM
until has_certificate nodeagent && has_certificate proxy; do sleep 1; done
# The join ends with this container, and has yet to say that it worked.
sleep 2
