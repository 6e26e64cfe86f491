// Package schema has the JSON Schema with which editors complete and check engagement files. The parser
// is the authority: it checks more, and forgives the case of words. A test holds the two to the same keys.
package schema

import _ "embed"

// Filename is what a copy beside an engagement file is called.
const Filename = "firebreak.schema.json"

// JSON is the schema, in draft 7.
//
//go:embed firebreak.schema.json
var JSON string
