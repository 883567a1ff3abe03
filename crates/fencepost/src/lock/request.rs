pub(crate) use crate::base::wait::{Wait, unless_busy}; // SHIM
