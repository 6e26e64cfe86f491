openapi: 3.0.3
info: {title: Payments, version: "1"}
servers:
  - url: https://{region}.payments.test/{version}
    variables: {region: {default: eu}, version: {default: v1}}
paths:
  /charges:
    get:
      responses:
        "200":
          description: A page
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Charge"}}
    post:
      responses:
        402: {$ref: "#/components/responses/Declined"}
        201:
          description: Made
          headers:
            Location: {schema: {type: string, example: /v1/charges/ch_1}}
            Content-Length: {schema: {type: integer}}
          content:
            application/json:
              examples:
                paid: {value: {id: ch_1, paid: true, amount: 10.50, note: Zoë}}
                pending: {$ref: "#/components/examples/Pending"}
        5XX: {description: Down}
  /charges/{id}:
    get:
      responses:
        default:
          description: One
          content:
            application/xml: {schema: {$ref: "#/components/schemas/Charge"}}
            application/json: {schema: {$ref: "#/components/schemas/Charge"}}
    delete:
      responses: {"204": {description: Gone}}
  /charges/{id}.csv:
    get:
      responses: {"200": {description: A row, content: {text/csv: {example: "id\nch_1\n"}}}}
  /charges/latest:
    get:
      responses: {"200": {description: The last, content: {text/plain: {example: latest}}}}
  /health:
    servers: [{url: /}]
    get:
      responses: {"200": {description: Up}}
components:
  examples:
    Pending: {value: {id: ch_2, paid: false}}
  responses:
    Declined: {description: Declined, content: {application/problem+json: {example: {title: declined}}}}
  schemas:
    Charge:
      required: [id]
      properties:
        id: {type: string, pattern: "^ch_[0-9]{3}$"}
        amount: {type: integer, minimum: 50}
        card: {type: string, writeOnly: true}
        refund: {$ref: "#/components/schemas/Charge"}
