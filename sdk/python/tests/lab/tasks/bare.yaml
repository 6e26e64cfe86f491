name: bare
expires: 1h
allow_emulation: true
