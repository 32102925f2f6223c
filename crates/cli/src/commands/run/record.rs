//! The *record* of a batch, which is all that outlasts a run: a file with one byte for each item,
//! which says whether it is done.
//!
//! The file's name is a hash of the batch, so no other batch finds it. A run holds a lock on the
//! file, which the system lets go when the run ends in any way. A mark that is lost only makes an
//! item run again, so marks are synced in the background. But the marks of a finished batch must not
//! come back after a power cut, so their removal is synced.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ring::digest::{Context, SHA256};

use crate::failure::Failure;

const LEFT: u8 = 0;
const DONE: u8 = 1;
/// How long the record of a batch stays, if nobody goes on with it.
const KEPT_FOR: Duration = Duration::from_hours(30 * 24);

pub struct Record {
    path: PathBuf,
    file: File,
    marks: Vec<u8>,
    /// How many of the marks are [`DONE`].
    done: usize,
}

impl Record {
    /// Opens and locks the record of a batch in the working directory. It is blank if the batch is
    /// new or was finished, or with `from_scratch`.
    pub fn open(
        command: &[OsString],
        items: &[Vec<u8>],
        from_scratch: bool,
    ) -> Result<Self, Failure> {
        let working_directory = std::env::current_dir().map_err(|error| {
            Failure::Failed(format!("cannot find the working directory: {error}"))
        })?;
        let directory = directory();
        let path = directory.join(name(&working_directory, command, items));
        let opened = (|| {
            DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
            remove_abandoned(&directory)?;
            lock(&path)?.map(|file| Self::read(path, file, items.len(), from_scratch)).transpose()
        })();
        opened.map_err(|error| unwritable(&directory, &error))?.ok_or_else(|| {
            Failure::Failed(
                "this batch is running already, with the same command, directory and items".into(),
            )
        })
    }

    fn read(path: PathBuf, file: File, items: usize, from_scratch: bool) -> io::Result<Self> {
        let mut marks = Vec::new();
        (&file).read_to_end(&mut marks)?;
        marks.resize(items, LEFT);
        let done = marks.iter().filter(|mark| **mark == DONE).count();
        let mut record = Self { path, file, marks, done };
        if done > 0 && (from_scratch || done == items) {
            record.clear()?;
        }
        Ok(record)
    }

    pub fn done(&self) -> usize {
        self.done
    }

    /// Returns whether the batch has an item at `index` that is not done.
    pub fn is_left(&self, index: usize) -> bool {
        self.marks.get(index).is_some_and(|mark| *mark != DONE)
    }

    pub fn mark_done(&mut self, index: usize) -> Result<(), Failure> {
        self.done += usize::from(self.is_left(index));
        self.marks[index] = DONE;
        self.file
            .write_all_at(&[DONE], index as u64)
            .map_err(|error| unwritable(&self.path, &error))
    }

    /// Returns a second handle to the file, through which another thread can sync it.
    pub fn handle(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    /// Makes the marks last, for the run that goes on with this batch.
    pub fn keep(&self) -> Result<(), Failure> {
        self.file.sync_data().map_err(|error| unwritable(&self.path, &error))
    }

    /// Removes the record, so that the next run of this batch does all of it.
    pub fn remove(&mut self) -> Result<(), Failure> {
        let removed = self.clear().and_then(|()| fs::remove_file(&self.path));
        removed.map_err(|error| unwritable(&self.path, &error))
    }

    fn clear(&mut self) -> io::Result<()> {
        self.marks.fill(LEFT);
        self.done = 0;
        self.file.set_len(0)?;
        self.file.sync_data()
    }
}

/// Returns where records are kept. It is not the working directory, where `find` would list them.
fn directory() -> PathBuf {
    let given = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let home = || std::env::home_dir().unwrap_or("/".into());
    given.unwrap_or_else(|| home().join(".local/state")).join("millpond/batches")
}

fn name(working_directory: &Path, command: &[OsString], items: &[Vec<u8>]) -> String {
    let mut hash = Context::new(&SHA256);
    hash.update(&(command.len() as u64).to_le_bytes());
    let words = command.iter().map(|word| word.as_bytes());
    let parts = [working_directory.as_os_str().as_bytes()].into_iter().chain(words);
    // No part can have a NUL, so different batches give different bytes.
    for part in parts.chain(items.iter().map(Vec::as_slice)) {
        hash.update(part);
        hash.update(&[0]);
    }
    hash.finish().as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Opens or creates a record's file, and locks it. Returns `None` if another run has the lock.
fn lock(path: &Path) -> io::Result<Option<File>> {
    loop {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
            // The run that had the lock has removed the file since it was opened here.
            Ok(()) if file.metadata()?.nlink() == 0 => {}
            Ok(()) => return Ok(Some(file)),
        }
    }
}

fn remove_abandoned(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)?.flatten() {
        let age =
            entry.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
        if age.is_some_and(|age| age > KEPT_FOR)
            && let Ok(Some(_locked)) = lock(&entry.path())
        {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn unwritable(path: &Path, error: &io::Error) -> Failure {
    Failure::Failed(format!(
        "cannot note which items are done in {}: {error}; set XDG_STATE_HOME to a directory that \
         can be written",
        path.display()
    ))
}
