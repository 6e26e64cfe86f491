# The target is a replica, so nothing leaves Firebreak. Every engagement has a board.
name: swarm
expires: 1h
replicas:
  - name: site.replica.test
    template: base
    ports: [8080]
    # A site of seven pages, and one broken link.
    command:
      - python3
      - -c
      - |
        import http.server, socketserver

        LINKS = {
            "/": ["/kitchen", "/garden", "/about"],
            "/kitchen": ["/", "/kitchen/kettle", "/kitchen/pan"],
            "/kitchen/kettle": ["/kitchen/pan"],
            "/kitchen/pan": ["/kitchen/kettle"],
            "/garden": ["/", "/garden/rake"],
            "/garden/rake": ["/garden/spade"],
            "/about": ["/"],
        }

        class Site(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                if self.path not in LINKS:
                    return self.send_error(404)
                self.send_response(200)
                self.end_headers()
                self.wfile.write("".join(f'<a href="{to}">{to}</a>' for to in LINKS[self.path]).encode())

        socketserver.ThreadingTCPServer(("", 8080), Site).serve_forever()
