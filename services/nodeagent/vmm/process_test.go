package vmm

import (
	"fmt"
	"testing"
)

func TestLastWordsSayWhereAKernelFailed(t *testing.T) {
	var p Process
	fmt.Fprint(&p.console, "[ 5.1] Oops: int3: 0000 [#1]\r\n[ 5.1] RIP: 0010:somewhere+0x5/0x10\r\n[ 5.2] Kernel panic - not syncing: Fatal exception\r\n")
	if got := p.LastWords(); got != `"Kernel panic - not syncing: Fatal exception; Oops: int3: 0000 [#1]; RIP: 0010:somewhere+0x5/0x10"` {
		t.Errorf("got %s", got)
	}
}
