package main

import (
	"fmt"
	"math"
	"strings"
)

// chart draws how many times better or worse than its target each result is, with its spread, as SVG.
func chart(results []result) string {
	const labels, plot, row, top, widest = 190, 520, 22, 44, 4.0 // The scale ends at 2^widest times.
	x := func(better float64) float64 {
		return labels + plot/2*(1+max(-widest, min(widest, math.Log2(better)))/widest)
	}
	var rows strings.Builder
	y := top
	for _, r := range results {
		var better func(value float64) float64
		switch {
		case r.AtMost != 0:
			better = func(value float64) float64 { return r.AtMost / max(value, 1e-9) }
		case r.AtLeast != 0:
			better = func(value float64) float64 { return value / r.AtLeast }
		default:
			continue
		}
		from, to := x(1), x(better(r.Value))
		fmt.Fprintf(&rows, `<text x="%d" y="%d" text-anchor="end">%s</text>`+"\n", labels-10, y+4, r.Name)
		fmt.Fprintf(&rows, `<rect x="%.1f" y="%d" width="%.1f" height="14" fill="%s"/>`+"\n", min(from, to), y-7, math.Abs(to-from), map[bool]string{true: "#3b7dd8", false: "#e08a1e"}[r.met()])
		fmt.Fprintf(&rows, `<path d="M%.1f %dH%.1f" stroke="#222"/>`+"\n", x(better(r.Spread[0])), y, x(better(r.Spread[1])))
		y += row
	}
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">`+"\n", labels+plot+50, y)
	svg.WriteString(`<rect width="100%" height="100%" fill="#fff"/>` + "\n")
	for better, label := range []string{"16× worse", "4× worse", "target", "4× better", "16× better"} {
		at := x(math.Pow(4, float64(better-2)))
		fmt.Fprintf(&svg, `<text x="%.1f" y="18" text-anchor="middle">%s</text><path d="M%.1[1]f 26V%[3]d" stroke="#bbb"/>`+"\n", at, label, y-8)
	}
	return svg.String() + rows.String() + "</svg>\n"
}
