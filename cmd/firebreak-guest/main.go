// Command firebreak-guest is the init and the agent inside each VM. It lives in the initramfs and
// needs nothing from the image, not even a shell.
package main

import (
	"log"
	"os"

	"github.com/firebreak-dev/firebreak/cmd/firebreak-guest/internal/agent"
	"github.com/firebreak-dev/firebreak/cmd/firebreak-guest/internal/boot"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("firebreak-guest: ")
	if os.Getpid() != 1 {
		log.Fatal("this is a VM's init, and does not run anywhere else")
	}
	// When init exits the kernel panics, which ends the VMM, which the nodeagent sees.
	guest, err := boot.Run()
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(agent.Serve(guest, boot.WorkloadCgroup))
}
