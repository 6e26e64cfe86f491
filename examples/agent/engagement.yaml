# main.go fills in the host, and gives the engagement and its secret a name of their own.
# The target is a replica, so only the model's requests leave Firebreak.
name: agent
expires: 1h
channels:
  model:
    hosts: ["https://${HOST}"]
    token_budget: 200k   # requests are denied once it is spent
credentials:
  # The proxy adds the key on the way out. The sandbox never has it.
  - {name: model, host: "${HOST}", header: X-Api-Key, secret: agent, always: true}
replicas:
  - name: shop.replica.test
    template: base
    ports: [8080]
    # A shop of three pages.
    command:
      - python3
      - -c
      - |
        import http.server, socketserver

        PAGES = {
            "/": 'We sell <a href="/kettle">a kettle</a> and <a href="/rake">a rake</a>.',
            "/kettle": "The copper kettle costs 40 coins.",
            "/rake": "The garden rake costs 15 coins.",
        }

        class Shop(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                if self.path not in PAGES:
                    return self.send_error(404)
                self.send_response(200)
                self.end_headers()
                self.wfile.write(PAGES[self.path].encode())

        socketserver.ThreadingTCPServer(("", 8080), Shop).serve_forever()
