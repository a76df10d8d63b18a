//! The source for tpgate's own ranks. They send each other a summary of every row, and each of them
//! checks some of the sites.

mod assignment;
pub mod dispatch;
mod rows;
mod site;
mod summaries;

pub use assignment::CheckAssignment;
pub use rows::{Difference, Rows};
pub use site::SiteCheck;
pub use summaries::{SiteSummaries, sum};
