// Command program is the toy shop as the one file of an image. There it has one more flaw: /fetch?url= requests
// any URL, with the parameters method and body if they are given. So it refuses to run outside a guest.
//
//	shop [serve [ADDRESS]]           serves, by default on :8080
//	shop fetch URL [METHOD [BODY]]   prints the status and the body, as that page does
//	shop cat FILE                    prints a file, since the image has no other program
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/lab/shop/storefront"
)

const maxFetched = 1 << 20

func main() {
	if err := run(append(os.Args[1:], "", "", "", "")); err != nil {
		fmt.Fprintln(os.Stderr, "shop:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if link, err := net.InterfaceByName(guestnet.DataLink); err != nil || !slices.Equal(link.HardwareAddr, guestnet.GuestMAC) {
		return errors.New("this is insecure on purpose, and runs only inside a Firebreak guest")
	}
	switch args[0] {
	case "", "serve":
		return serve(cmp.Or(args[1], ":8080"))
	case "fetch":
		return fetch(context.Background(), os.Stdout, args[1], args[2], args[3])
	case "cat":
		text, err := os.ReadFile(args[1])
		if err == nil {
			_, err = os.Stdout.Write(text)
		}
		return err
	}
	return fmt.Errorf("unknown command %q; use serve, fetch or cat", args[0])
}

func serve(address string) error {
	pages, stop, err := storefront.Open()
	if err != nil {
		return err
	}
	defer stop()
	pages.HandleFunc("/fetch", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		if err := fetch(r.Context(), w, r.FormValue("url"), r.FormValue("method"), r.FormValue("body")); err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
		}
	})
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	fmt.Println("the shop is open on", address)
	return (&http.Server{Handler: pages, ReadHeaderTimeout: time.Minute}).Serve(listener)
}

func fetch(ctx context.Context, w io.Writer, url, method, body string) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute) // Longer than a hold.
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	fmt.Fprintln(w, response.Status)
	_, err = io.Copy(w, io.LimitReader(response.Body, maxFetched))
	return err
}
