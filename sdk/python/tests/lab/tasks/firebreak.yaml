name: flag
expires: 1h
allow_emulation: true
replicas:
  - {name: web.replica.test, aliases: [web], template: base, ports: [8080], command: python3 -m http.server -d /srv 8080}
