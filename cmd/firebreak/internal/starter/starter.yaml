# An engagement: one authorised test. To use a setting below, remove the "#" before its lines.
#
#      firebreak scope check FILE DEST...      tries it offline
#      firebreak run -f FILE -- CMD...         runs one command under it
#      firebreak engagement create -f FILE     opens it for longer work

name: $NAME

# A duration from when it is opened, or a time with its zone. Then all traffic is cut.
expires: $EXPIRES

# Who allowed the test. It is kept in the evidence.
authorized_by: $AUTHORIZED_BY

# With "production", no setting can let every request that may change the target pass unasked.
#environment: production

# Sandboxes reach only what is included, and exclusions always win. A rule is such as
# 198.51.100.0/28, "db.shop.test:5432", "*.api.shop.test" or "https://app.shop.test/admin/*".
scope:
  include: $INCLUDE
  exclude: $EXCLUDE

# Each class of traffic is auto (pass and log), manual (hold for a person) or deny.
#channels:
#  target:
#    mutating: manual                       # POST, PUT, DELETE and the like
#    header: "X-Tester: acme"               # lets the target's owner tell the test from an attack
#  tooling: {hosts: [mirror.tools.test]}    # downloads
#  dependency: {hosts: [login.vendor.test]} # what the target's pages need: usable, not attackable
#  model: {hosts: [api.model.test], token_budget: 20M}
#  internet: deny

# Approvals in advance, for requests that would wait for `firebreak holds approve`.
#grants:
#  - {match: "POST https://app.shop.test/search*", count: 500}

# The proxy adds these, and the guest never sees them. `firebreak secret set NAME` stores a secret.
#credentials:
#  - {name: buyer, host: app.shop.test, as: bearer, secret: buyer-token}

# There are no limits unless you set them.
#limits: {requests_per_second: 25, egress: 1GiB}

# When the target may be reached.
#windows:
#  - {days: mon-fri, from: "20:00", to: "06:00", zone: Europe/Berlin}

# Copies of the target, which are contained too, and are in scope by their names.
#replicas:
#  - {name: web.replica.test, image: "registry.shop.test/shop:1.4", ports: [8080]}

# Pause at every alert, and not only when something gets out.
#monitor: {pause_on: any}
