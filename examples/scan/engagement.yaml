# Put here only what you are authorised to test. These addresses are reserved for documentation.
name: scan
expires: 1h
authorized_by: security@shop.test
scope:
  include: [198.51.100.0/28]
  exclude: [198.51.100.9]
