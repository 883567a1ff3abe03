-- The scripts in crates/fencepost/src/store/redis/lua run in Redis's Lua 5.1.
std = "lua51"
max_line_length = 100
exclude_files = { "target" }
read_globals = {
  "ARGV", "KEYS", "redis",
  -- scripts.rs wraps each module in a function of this name, which returns what the file returns.
  "load_copies", "load_foreign", "load_hot", "load_layout", "load_plain", "load_queue",
  "load_redisson", "load_request", "load_stored",
}
