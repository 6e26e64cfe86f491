package metrics

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"
)

// other stands for any value that a label does not list.
const other = "other"

// A label has a closed set of values.
type label struct {
	name   string
	values []string
	// allows takes the place of values, where those are too many to start at zero.
	allows func(string) bool
}

func oneOf(name string, values ...string) label { return label{name: name, values: values} }

type labels []label

func (ls labels) names() (names []string) {
	for _, l := range ls {
		names = append(names, l.name)
	}
	return names
}

// bound is the only way from a value to a series.
func (ls labels) bound(values []string) []string {
	bounded := make([]string, len(ls))
	for i, l := range ls {
		if bounded[i] = other; slices.Contains(l.values, values[i]) || (l.allows != nil && l.allows(values[i])) {
			bounded[i] = values[i]
		}
	}
	return bounded
}

// each calls do with every combination of listed values. A counter that starts at zero shows its first increase.
func (ls labels) each(do func(values []string), chosen ...string) {
	if len(chosen) == len(ls) {
		do(chosen)
		return
	}
	for _, value := range ls[len(chosen)].values {
		ls.each(do, append(slices.Clip(chosen), value)...)
	}
}

// A Counter only grows. Its methods take a value for each of its labels, as do those of a Gauge and a Histogram.
type Counter struct {
	vec    *prometheus.CounterVec
	labels labels
}

func counter(in roles, name, help string, ls ...label) Counter {
	c := Counter{prometheus.NewCounterVec(prometheus.CounterOpts{Namespace: namespace, Name: name, Help: help}, labels(ls).names()), ls}
	c.labels.each(func(values []string) { c.Add(0, values...) })
	declare(in, c.vec)
	return c
}

// Add counts n.
func (c Counter) Add(n uint64, values ...string) {
	c.vec.WithLabelValues(c.labels.bound(values)...).Add(float64(n))
}

// A Gauge has no series until it is set.
type Gauge struct {
	vec    *prometheus.GaugeVec
	labels labels
}

func gauge(in roles, name, help string, ls ...label) Gauge {
	g := Gauge{prometheus.NewGaugeVec(prometheus.GaugeOpts{Namespace: namespace, Name: name, Help: help}, labels(ls).names()), ls}
	declare(in, g.vec)
	return g
}

// atZero is for one that is only ever added to.
func (g Gauge) atZero() Gauge {
	g.Set(0)
	return g
}

// Set gives it a value.
func (g Gauge) Set(n float64, values ...string) {
	g.vec.WithLabelValues(g.labels.bound(values)...).Set(n)
}

// SetTo gives it 1 or 0.
func (g Gauge) SetTo(truth bool, values ...string) {
	if truth {
		g.Set(1, values...)
	} else {
		g.Set(0, values...)
	}
}

// SetAll sets every series of a gauge with one label. Those that counts lacks become 0.
func (g Gauge) SetAll(counts map[string]float64) {
	g.labels.each(func(values []string) { g.Set(counts[values[0]], values...) })
}

// Add changes its value.
func (g Gauge) Add(n float64, values ...string) {
	g.vec.WithLabelValues(g.labels.bound(values)...).Add(n)
}

// Forget removes its series, for when its value is not known.
func (g Gauge) Forget() { g.vec.Reset() }

// A Histogram is of durations, in seconds.
type Histogram struct {
	vec    *prometheus.HistogramVec
	labels labels
}

func histogram(in roles, name, help string, buckets []float64, ls ...label) Histogram {
	h := Histogram{prometheus.NewHistogramVec(prometheus.HistogramOpts{Namespace: namespace, Name: name, Help: help, Buckets: buckets}, labels(ls).names()), ls}
	h.labels.each(func(values []string) { h.vec.WithLabelValues(values...) })
	declare(in, h.vec)
	return h
}

// Observe counts one.
func (h Histogram) Observe(seconds float64, values ...string) {
	h.vec.WithLabelValues(h.labels.bound(values)...).Observe(seconds)
}
