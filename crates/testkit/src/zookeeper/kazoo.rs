//! The Python program under `interop/kazoo`.

use std::path::Path;
use std::process::Command;

/// A command that runs the kazoo peer. Its arguments and orders are at the top of `peer.py`.
pub fn kazoo() -> Command {
    // Only Debian's own Python sees the package python3-kazoo.
    let mut python = Command::new("/usr/bin/python3");
    python.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../interop/kazoo/peer.py"));
    python
}
