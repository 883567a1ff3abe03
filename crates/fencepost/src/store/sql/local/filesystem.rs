//! What kind of filesystem a directory is on.

use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(super) enum Filesystem {
    Disk,
    Memory,
    /// The files of a container, which end with it.
    Overlay,
    /// Other hosts may have it mounted too.
    Network(&'static str),
    Unknown,
}

impl Filesystem {
    #[cfg(target_os = "linux")]
    pub(super) fn of(directory: &Path) -> Self {
        // The number is 32 bits wide, in a field whose type differs from machine to machine.
        rustix::fs::statfs(directory)
            .map_or(Self::Unknown, |found| Self::numbered(found.f_type as u32))
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn of(_: &Path) -> Self {
        Self::Unknown
    }

    /// The numbers are those of statfs(2).
    #[cfg(target_os = "linux")]
    fn numbered(magic: u32) -> Self {
        Self::Network(match magic {
            0x6969 => "NFS",
            0x517b | 0xff53_4d42 | 0xfe53_4d42 => "SMB",
            0x00c3_6400 => "Ceph",
            0x5346_414f | 0x6b41_4653 => "AFS",
            0x0102_1997 => "9P",
            0x0116_1970 => "GFS2",
            0x7461_636f => "OCFS2",
            0x0bd0_0bd0 => "Lustre",
            0x4750_4653 => "GPFS",
            0x786f_4256 => "a VirtualBox share",
            0x6573_5546 => "FUSE",
            // tmpfs, ramfs
            0x0102_1994 | 0x8584_58f6 => return Self::Memory,
            0x794c_7630 => return Self::Overlay,
            _ => return Self::Disk,
        })
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_network_filesystem_is_named_and_a_disk_is_not() {
    assert_eq!(Filesystem::numbered(0x6969), Filesystem::Network("NFS"));
    assert_eq!(Filesystem::numbered(0xef53), Filesystem::Disk);
}
