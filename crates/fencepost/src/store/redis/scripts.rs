//! The Lua scripts, put together from the modules in `lua/`.

use std::sync::LazyLock;

use redis::{Arg, Cmd};

/// A script's text, and the digest by which servers know it.
pub(super) struct Script {
    pub source: &'static str,
    pub digest: String,
}

/// A Lua file, after the modules that it loads. Each of those becomes a function, so that a call
/// pays only for the ones that it needs. A module's own modules are defined inside it.
macro_rules! lua {
    ($file:literal $([ $($module:literal $([ $($inner:tt)* ])?),* ])?) => {
        concat!(
            $($(
                "local function load_", $module, "(...)\n",
                lua!($module $([ $($inner)* ])?),
                "end\n",
            )*)?
            include_str!(concat!("lua/", $file, ".lua")),
        )
    };
}

pub(super) static APPLY: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        lua!("apply" ["hot", "request" ["plain", "redisson", "layout", "stored", "foreign", "queue"]]),
    )
});
pub(super) static RENEW: LazyLock<Script> =
    LazyLock::new(|| Script::new(lua!("renew" ["plain", "redisson", "layout", "stored"])));
pub(super) static INSPECT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(lua!("inspect" ["plain", "redisson", "layout", "stored", "foreign"]))
});
pub(super) static SWAP: LazyLock<Script> = LazyLock::new(|| Script::new(lua!("swap"["copies"])));
pub(super) static FIND: LazyLock<Script> = LazyLock::new(|| Script::new(lua!("find")));
pub(super) static NOTICE: LazyLock<Script> = LazyLock::new(|| Script::new(lua!("notice")));

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, digest: redis::Script::new(source).get_hash().to_owned() }
    }

    /// A call by digest, to which the caller adds so many keys and then the arguments.
    pub(super) fn call(&self, keys: usize) -> Cmd {
        self.call_by("EVALSHA", keys)
    }

    /// The same by `EVALSHA` or `EVALSHA_RO`.
    pub(super) fn call_by(&self, verb: &str, keys: usize) -> Cmd {
        let mut command = Cmd::with_capacity(4 + keys * 4, 128 + keys * 96);
        command.arg(verb).arg(self.digest.as_str()).arg(keys);
        command
    }

    /// The same call with the script's text, which also leaves it with the server.
    pub(super) fn with_source(&self, call: &Cmd) -> Cmd {
        let is_read_only = matches!(call.args_iter().next(), Some(Arg::Simple(b"EVALSHA_RO")));
        let mut command = redis::cmd(if is_read_only { "EVAL_RO" } else { "EVAL" });
        command.arg(self.source);
        for argument in call.args_iter().skip(2) {
            if let Arg::Simple(bytes) = argument {
                command.arg(bytes);
            }
        }
        command
    }
}
