CREATE TABLE IF NOT EXISTS items (id bigint PRIMARY KEY, stock bigint NOT NULL);
CREATE TABLE IF NOT EXISTS orders (item bigint, buyer bigint, PRIMARY KEY (item, buyer));
CREATE TABLE IF NOT EXISTS accounts (id bigint PRIMARY KEY, cents bigint NOT NULL);

INSERT INTO items VALUES (1, 100) ON CONFLICT DO NOTHING;
