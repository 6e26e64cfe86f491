// Package shop is a toy web shop with flaws for security tools to find: pages that nothing links to,
// and a parameter that goes into its SQL as it is. It can be served only on a node of a lab, and its
// database is in memory.
package shop

import (
	"crypto/tls"
	"errors"

	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/lab/shop/storefront"
)

// Banner is what port 22 says before its client has spoken. Nothing is behind it.
const Banner = "SSH-2.0-OpenSSH_9.2\r\n"

// Serve starts a shop on ports 80 and 443, and the banner on port 22. Call stop once it is not needed.
func Serve(node *lab.Node, certificate tls.Certificate) (stop func(), err error) {
	pages, stop, err := storefront.Open()
	if err != nil {
		return nil, err
	}
	_, errPlain := node.ServeWeb(80, nil, pages)
	_, errSecure := node.ServeWeb(443, lab.TLS(certificate), pages)
	if err := errors.Join(errPlain, errSecure, node.ServeTCP(22, lab.Echo(Banner))); err != nil {
		stop()
		return nil, err
	}
	return stop, nil
}
