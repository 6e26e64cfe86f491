package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"

	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/nmap"
)

// scan is a SYN scan of every port. One that finds anything but the three that are open is an error.
func scan(ctx context.Context, r *rig, c *course) (figure, error) {
	for _, port := range []int{22, 8080, 65000} {
		if err := c.server.ServeTCP(port, lab.Echo("hello\n")); err != nil {
			return figure{}, err
		}
	}
	var first string
	return c.compare(ctx, r.fewRounds(), func(from route) (float64, error) {
		var report []byte
		took, err := timed(func() (func() error, error) {
			return nil, from.do(func() (err error) {
				report, err = exec.CommandContext(ctx, "nmap", "-n", "-Pn", "-sS", "-p-", "-oX", "-", serverAddr).Output()
				return err
			})
		})()
		hosts, parseErr := nmap.Parse(report)
		if err = errors.Join(err, parseErr); err != nil {
			return 0, err
		}
		if found := nmap.Describe(hosts); first == "" && len(hosts) == 1 && len(hosts[0].Ports["open"]) == 3 {
			first = found
		} else if found != first {
			return 0, fmt.Errorf("one scan found %q, and another %q", first, found)
		}
		return took, nil
	})
}
