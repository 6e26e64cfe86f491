// Command firebreak is the command line, and every service.
package main

import (
	"os"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args[1:])) }
