//! The Lua scripts, put together from the modules in `lua/`.

use std::sync::LazyLock;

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
        lua!("apply" ["request" ["plain", "redisson", "layout", "stored", "foreign", "queue"]]),
    )
});
pub(super) static RENEW: LazyLock<Script> =
    LazyLock::new(|| Script::new(lua!("renew" ["plain", "redisson", "layout", "stored"])));
pub(super) static INSPECT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(lua!("inspect" ["plain", "redisson", "layout", "stored", "foreign"]))
});
pub(super) static SWAP: LazyLock<Script> = LazyLock::new(|| Script::new(lua!("swap")));
pub(super) static FIND: LazyLock<Script> = LazyLock::new(|| Script::new(lua!("find")));

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, digest: redis::Script::new(source).get_hash().to_owned() }
    }
}
