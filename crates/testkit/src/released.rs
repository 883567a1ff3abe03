//! The command of the last release, as `scripts/build-released` builds it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Where it is. Panics if it is not built.
pub fn program() -> PathBuf {
    let target = env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let program = root.join(target).join("released/fencepost");
    program.canonicalize().unwrap_or_else(|_| {
        panic!("{} is missing: run scripts/build-released, or scripts/test", program.display())
    })
}

/// A command that runs it. It refuses a URL with an option that is newer than the release.
pub fn command() -> Command {
    Command::new(program())
}
