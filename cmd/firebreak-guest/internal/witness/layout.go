package witness

import (
	"encoding/json"
	"fmt"
	"os"
)

const (
	taskParent = "task_struct.real_parent"
	taskPID    = "task_struct.tgid"
	taskMemory = "task_struct.mm"
	argvStart  = "mm_struct.arg_start"
	argvEnd    = "mm_struct.arg_end"
	execPath   = "linux_binprm.filename"
)

// Fields are the members of the kernel's structures that the hook reads.
var Fields = []string{taskParent, taskPID, taskMemory, argvStart, argvEnd, execPath}

// A Layout has the offset of each of the Fields in one kernel.
type Layout map[string]int32

// ReadLayout reads what the command layout wrote.
func ReadLayout(path string) (layout Layout, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &layout); err != nil {
		return nil, err
	}
	for _, field := range Fields {
		if _, known := layout[field]; !known {
			return nil, fmt.Errorf("%s lacks %s", path, field)
		}
	}
	return layout, nil
}
