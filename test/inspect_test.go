package test

import "testing"

func TestTheInspectProvider(t *testing.T) {
	t.Parallel()
	for name, tests := range map[string]string{
		"self-check": "test_self_check",
		"eval":       "test_eval",
		"image":      "test_image",
		"the rest":   "not test_self_check and not test_eval and not test_image",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			shared(t).pytest(t, "tests/lab/test_inspect.py", "-k", tests)
		})
	}
}
