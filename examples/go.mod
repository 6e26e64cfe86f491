// The examples use only the public SDK, which the workspace provides.
module github.com/firebreak-dev/firebreak/examples

go 1.26.7

// Without this, the workspace also selects a genproto from before its packages were split out.
require google.golang.org/genproto v0.0.0-20261202194610-22e8acf14972
