//! A file that changes after it was opened is never read as if it had not.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
    thread,
    time::Duration,
};

use anyhow::Result;
use tpgate_numerics::precision::Precision;
use tpgate_testing::{assert_refused, files::resize};

use crate::{Model, WEIGHTS};

/// Opens the small model as a rank does, changes its weights' file, and reads from it again.
fn read_after(change: impl FnOnce(&Path)) -> Result<()> {
    let model = Model::new();
    let (checkpoint, _) = model.open()?;
    checkpoint.used.keys().try_for_each(|name| checkpoint.tensors.digest(name).map(drop))?;
    // A file's times advance only with the kernel's tick.
    thread::sleep(Duration::from_millis(30));
    change(&model.path(WEIGHTS));
    let spec = &checkpoint.layout.all(&checkpoint.config)[0];
    checkpoint.tensors.read(spec, &spec.whole(), Precision::Fp32).map(drop)
}

fn overwrite(path: &Path) -> File {
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(b"other bytes", 50_000).unwrap();
    file
}

#[test]
fn each_kind_of_change_is_named_with_its_file() {
    let replace = |path: &Path| {
        fs::copy(path, path.with_extension("new")).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    };
    assert_refused(read_after(|path| drop(overwrite(path))), &[WEIGHTS, "was rewritten"]);
    assert_refused(read_after(|path| resize(path, 99)), &[WEIGHTS, "was truncated"]);
    assert_refused(read_after(replace), &[WEIGHTS, "was replaced"]);
    assert_refused(read_after(|path| fs::remove_file(path).unwrap()), &[WEIGHTS, "was removed"]);
}

#[test]
fn a_writer_that_puts_the_time_back_is_noticed() {
    let hidden = |path: &Path| {
        let modified = path.metadata().unwrap().modified().unwrap();
        overwrite(path).set_modified(modified).unwrap();
    };
    assert_refused(read_after(hidden), &[WEIGHTS, "was rewritten"]);
}

#[test]
fn new_permissions_or_a_new_link_are_no_change() {
    read_after(|path| fs::set_permissions(path, Permissions::from_mode(0o400)).unwrap()).unwrap();
    read_after(|path| fs::hard_link(path, path.with_extension("link")).unwrap()).unwrap();
}
