// Package deploy has the tests of what this directory ships: the Debian package with its units and
// examples, the container file and the Helm chart. docs/deploy.md describes them.
package deploy
