//! `fencepost._native`: the library's calls, as the Python package needs them.
//!
//! No thread of Rust's ever takes the GIL or calls Python. Python's threads poll the library's
//! futures, and fetch its log. So code that keeps the GIL cannot stall a renewal, and nothing can
//! reach an interpreter that is shutting down.

#[cfg(not(unix))]
compile_error!("the Python package needs Unix");

mod call;
mod client;
mod convert;
mod doorbell;
mod exchange;
mod fork;
mod guard;
mod log;
mod once;
mod relay;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    log::install();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<call::Call>()?;
    module.add_class::<client::Client>()?;
    module.add_class::<client::Options>()?;
    module.add_class::<client::Owner>()?;
    module.add_class::<doorbell::Doorbell>()?;
    module.add_class::<exchange::Exchange>()?;
    module.add_class::<exchange::Request>()?;
    module.add_class::<guard::Guard>()?;
    module.add_class::<guard::Held>()?;
    module.add_class::<once::Claim>()?;
    module.add_class::<once::Once>()?;
    module.add_function(wrap_pyfunction!(exchange::schema, module)?)?;
    module.add_function(wrap_pyfunction!(log::log_waiting, module)?)?;
    module.add_function(wrap_pyfunction!(log::set_verbose, module)?)?;
    module.add_function(wrap_pyfunction!(log::take_log, module)?)
}
