package service

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

func TestAConsoleNeedsTLSUnlessItIsOnLoopback(t *testing.T) {
	for config, want := range map[ConsoleConfig]string{
		{}:                         "<nil>",
		{Listen: "127.0.0.1:7480"}: "<nil>",
		{Listen: "[::1]:7480", URL: "https://console.test/"}:                        "<nil>",
		{Listen: "192.0.2.11:8443", Certificate: "c.pem"}:                           "<nil>",
		{Listen: "[::]:8443", Certificate: "c.pem", URL: "https://console.test:84"}: "<nil>",
		{Listen: "192.0.2.11:8443"}:                                                 "console.certificate is required",
		{Listen: "0.0.0.0:8443", URL: "https://console.test"}:                       "console.certificate is required",
		{Listen: "0.0.0.0:8443", Certificate: "c.pem"}:                              "console.url is required",
		{Listen: "console.test:8443"}:                                               "console.listen must be",
		{URL: "https://console.test"}:                                               "console.listen must be",
		{Listen: "127.0.0.1:7480", URL: "http://console.test"}:                      "console.url must be",
		{Listen: "127.0.0.1:7480", URL: "https://console.test/path"}:                "console.url must be",
		{Listen: "127.0.0.1:7480", URL: "https://me@console.test"}:                  "console.url must be",
		{Listen: "127.0.0.1:7480", SessionLifetime: -time.Hour}:                     "console.session_lifetime",
	} {
		if got := fmt.Sprint(config.Check()); !strings.HasPrefix(got, want) {
			t.Errorf("%+v: got %s, want %s", config, got, want)
		}
	}
}
