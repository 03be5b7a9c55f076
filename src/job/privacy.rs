//! Keeps a job's output and journal as private as its input.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

/// Who may read a file, besides its owner.
#[derive(Clone, Copy)]
pub struct Readers {
    /// The id of the file's group, if its members may read.
    group: Option<u32>,
    everyone: bool,
}

impl Readers {
    /// A pipe's mode says nothing about its data, so a pipe restricts nobody.
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            group: (metadata.mode() & 0o040 != 0).then_some(metadata.gid()),
            everyone: metadata.mode() & 0o044 == 0o044 || !metadata.is_file(),
        })
    }

    /// The mode to create a file with, before the umask. Call [`restrict`](Self::restrict) before writing,
    /// since the new file's group is not known yet.
    pub fn creation_mode(self) -> u32 {
        self.allowed_bits(self.group) & 0o666
    }

    /// Removes the `file`'s permissions for everyone but these readers.
    pub fn restrict(self, file: &File) -> io::Result<()> {
        let metadata = file.metadata()?;
        let mode = metadata.mode() & 0o777;
        match mode & self.allowed_bits(Some(metadata.gid())) {
            allowed if allowed == mode => Ok(()),
            allowed => file.set_permissions(Permissions::from_mode(allowed)),
        }
    }

    fn allowed_bits(self, group: Option<u32>) -> u32 {
        match self {
            Self { everyone: true, .. } => 0o777,
            Self { group: Some(own), .. } if Some(own) == group => 0o770,
            _ => 0o700,
        }
    }
}
