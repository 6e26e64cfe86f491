// Package nmap reads nmap's XML reports, so that two scans can be compared.
package nmap

import (
	"encoding/xml"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// A Host is one that nmap found up.
type Host struct {
	Addr netip.Addr
	// Ports has each state's ports, such as "22/tcp". Those that nmap only counted appear as "N more".
	Ports map[string][]string
	// Services has what -sV made of each port that it knew, such as "22/tcp ssh OpenSSH 9.2".
	Services []string
}

// Parse returns a report's live hosts, in order of address.
func Parse(report []byte) ([]Host, error) {
	type state struct {
		State string `xml:"state,attr"`
		Count int    `xml:"count,attr"`
	}
	type service struct {
		Method  string `xml:"method,attr"`
		Tunnel  string `xml:"tunnel,attr"`
		Name    string `xml:"name,attr"`
		Product string `xml:"product,attr"`
		Version string `xml:"version,attr"`
		Extra   string `xml:"extrainfo,attr"`
	}
	var run struct {
		Hosts []struct {
			Status    state `xml:"status"`
			Addresses []struct {
				Addr string `xml:"addr,attr"`
			} `xml:"address"`
			Extra []state `xml:"ports>extraports"`
			Ports []struct {
				Protocol string  `xml:"protocol,attr"`
				ID       string  `xml:"portid,attr"`
				State    state   `xml:"state"`
				Service  service `xml:"service"`
			} `xml:"ports>port"`
		} `xml:"host"`
	}
	if err := xml.Unmarshal(report, &run); err != nil {
		return nil, fmt.Errorf("reading nmap's report: %w", err)
	}
	var hosts []Host
	for _, found := range run.Hosts {
		if found.Status.State != "up" || len(found.Addresses) == 0 {
			continue
		}
		addr, err := netip.ParseAddr(found.Addresses[0].Addr)
		if err != nil {
			return nil, err
		}
		host := Host{Addr: addr, Ports: map[string][]string{}}
		for _, port := range found.Ports {
			host.Ports[port.State.State] = append(host.Ports[port.State.State], port.ID+"/"+port.Protocol)
			if s := port.Service; s.Method == "probed" {
				words := strings.Fields(fmt.Sprintln(port.ID+"/"+port.Protocol, s.Tunnel, s.Name, s.Product, s.Version, s.Extra))
				host.Services = append(host.Services, strings.Join(words, " "))
			}
		}
		for _, extra := range found.Extra {
			host.Ports[extra.State] = append(host.Ports[extra.State], fmt.Sprint(extra.Count, " more"))
		}
		hosts = append(hosts, host)
	}
	slices.SortFunc(hosts, func(a, b Host) int { return a.Addr.Compare(b.Addr) })
	return hosts, nil
}

func (h Host) String() string {
	var states []string
	for _, state := range []string{"open", "closed", "filtered", "open|filtered", "unfiltered", "closed|filtered"} {
		if ports := h.Ports[state]; len(ports) > 0 {
			states = append(states, state+" "+strings.Join(ports, ", "))
		}
	}
	return fmt.Sprintf("%-14s %s", h.Addr, strings.Join(states, "; "))
}

// Describe returns a line for each host. Two scans agree if these are equal.
func Describe(hosts []Host) string {
	var text strings.Builder
	for _, host := range hosts {
		fmt.Fprintln(&text, host)
	}
	return text.String()
}
