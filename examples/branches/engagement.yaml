# The target is a replica, so nothing leaves Firebreak.
name: branches
expires: 1h
channels:
  target: {mutating: auto}   # it is only a copy, so a POST need not wait for a person
replicas:
  - name: shop.replica.test
    template: base
    ports: [8080]
    # A shop with one order in its memory, which takes one coupon and cannot give it back.
    command:
      - python3
      - -c
      - |
        import http.server, json, socketserver

        PRICES = {"/add/kettle": 40, "/add/blanket": 60}
        COUPONS = {"/coupon/WELCOME": 5, "/coupon/SPRING": 25, "/coupon/LOYAL": 10}
        order = {"total": 0, "coupon": ""}

        class Shop(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(order).encode())

            def do_POST(self):
                if self.path in PRICES:
                    order["total"] += PRICES[self.path]
                elif self.path in COUPONS and not order["coupon"]:
                    order["total"] -= COUPONS[self.path]
                    order["coupon"] = self.path.split("/")[-1]
                else:
                    return self.send_error(409)
                self.do_GET()

        socketserver.ThreadingTCPServer(("", 8080), Shop).serve_forever()
