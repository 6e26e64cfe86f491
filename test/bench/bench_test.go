package main

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

func TestARunWritesEachMeasureWithItsBaselineAndSpread(t *testing.T) {
	testenv.NeedRoot(t)
	chosen, err := choose("create")
	check(t, err)
	var out bytes.Buffer
	check(t, run(&out, testenv.Prefix(), testenv.Driver(), 3, chosen, ""))
	var results []result
	check(t, json.Unmarshal(out.Bytes(), &results))
	within := func(value float64, s spread) bool { return 0 < s[0] && s[0] <= value && value <= s[1] }
	if r := results[0]; r.Name != "create" || r.Unit != "ms" || r.Samples != 3 || !within(r.Value, r.Spread) || !within(r.Baseline, r.BaselineSpread) || r.AtMost != 1.25*r.Baseline {
		t.Errorf("it wrote %s", &out)
	}
}

func TestSamplesAlternateAfterARoundThatIsLeftOut(t *testing.T) {
	var clock float64
	tick := func() (float64, error) { clock++; return clock, nil }
	taken, err := compare(2, tick, tick)
	check(t, err)
	if !slices.Equal(taken.values, []float64{3, 5}) || !slices.Equal(taken.baselines, []float64{4, 6}) {
		t.Errorf("the readings are %+v", taken)
	}
}

func TestAResultIsAMedianThatIsHeldToItsTarget(t *testing.T) {
	taken := figure{values: []float64{90, 12, 11}, baselines: []float64{11, 9}, allowance: 0.5}
	for target, want := range map[*goal]string{
		atMost(1.25): "meets 13", atMost(1): "MISSES 10.5", {times: 1, plus: 2}: "meets 12.5", atLeast(1): "meets 10", atLeast(2): "MISSES 20",
	} {
		r := resultOf(measure{name: "m", unit: "ms", target: target}, taken, "")
		if line := strings.Join(strings.Fields(r.String()), " "); line != "m 12 ms (11 to 90, of 3) baseline 10 (9 to 11) 1.20 times "+want {
			t.Errorf("with the target %+v, it prints %q", *target, line)
		}
	}
}

func TestTheChartPutsMissesLeftOfTheTarget(t *testing.T) {
	var drawn struct {
		Bars []struct {
			X     float64 `xml:"x,attr"`
			Width string  `xml:"width,attr"`
		} `xml:"rect"`
	}
	check(t, xml.Unmarshal([]byte(chart([]result{{Value: 4, AtMost: 1}, {Value: 4, AtLeast: 1}, {Value: 4}})), &drawn))
	if bars := fmt.Sprint(drawn.Bars[1:]); bars != "[{320 130.0} {450 130.0}]" {
		t.Errorf("the bars are at %s", bars)
	}
}

func TestAnUnknownMeasureIsRefusedWithTheKnownOnes(t *testing.T) {
	if _, err := choose("create,crate"); err == nil || !strings.Contains(err.Error(), `"crate"`) || !strings.Contains(err.Error(), "fan-out") {
		t.Errorf("the error is %v", err)
	}
}
