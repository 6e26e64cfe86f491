// Package storefront has the toy shop's pages and its database. Serve it only in a lab or in a guest.
package storefront

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"html"
	"net/http"
	"strings"
	"time"

	_ "modernc.org/sqlite" // The driver.
)

const (
	stock = `CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT, price INTEGER);
		INSERT INTO items VALUES (1, 'Copper kettle', 40), (2, 'Garden rake', 15), (3, 'Wool blanket', 60);
		PRAGMA query_only = true`

	queryTimeout = 10 * time.Second
	maxRows      = 100
)

// Open stocks a shop. Call stop once it is not needed.
func Open() (_ *http.ServeMux, stop func(), err error) {
	db, err := sql.Open("sqlite", ":memory:")
	if err != nil {
		return nil, nil, err
	}
	db.SetMaxOpenConns(1) // Each connection would have a database of its own.
	if _, err := db.Exec(stock); err != nil {
		return nil, nil, errors.Join(err, db.Close())
	}
	return pages(db), func() { db.Close() }, nil
}

func pages(db *sql.DB) *http.ServeMux {
	mux := http.NewServeMux()
	fixed := func(pattern string, status int, text string) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, _ *http.Request) { page(w, status, text) })
	}
	fixed("/{$}", http.StatusOK, `Welcome. See <a href="/item?id=1">the first item</a>.`)
	fixed("/backup", http.StatusOK, "Last night's stock list.")
	fixed("/admin", http.StatusUnauthorized, "Staff must sign in.")
	fixed("/ledger", http.StatusForbidden, "Not for you.")
	fixed("/old/", http.StatusOK, "The shop as it was.")
	fixed("POST /restock", http.StatusOK, "Noted.")
	mux.HandleFunc("/item", func(w http.ResponseWriter, r *http.Request) {
		text, err := describe(r.Context(), db, r.FormValue("id"))
		if err != nil {
			page(w, http.StatusInternalServerError, html.EscapeString(err.Error()))
			return
		}
		page(w, http.StatusOK, text)
	})
	return mux
}

func page(w http.ResponseWriter, status int, text string) {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	fmt.Fprintf(w, "<html><head><title>Toy shop</title></head>\n<body>\n%s\n</body></html>\n", text)
}

// describe is injectable on purpose.
func describe(ctx context.Context, db *sql.DB, id string) (text string, err error) {
	if strings.Contains(id, ";") {
		return "", errors.New("one statement at a time") // A second could attach a file of the host's.
	}
	// A client that left would otherwise cost the connection, and with it the database.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), queryTimeout)
	defer cancel()
	rows, err := db.QueryContext(ctx, "SELECT name, price FROM items WHERE id = "+id)
	if err != nil {
		return "", err
	}
	defer rows.Close()
	for n := 0; n < maxRows && rows.Next(); n++ {
		var name, price sql.NullString
		if err := rows.Scan(&name, &price); err != nil {
			return "", err
		}
		text += fmt.Sprintf("<p>%s is in stock, and costs %s coins.</p>\n", html.EscapeString(name.String), html.EscapeString(price.String))
	}
	return text, rows.Err()
}
