#pragma once

#include <memory>

#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// An accelerator, as the saver needs it. Its framework implements this.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  /// Lets the device write to `memory` directly, for as long as the result lives.
  virtual std::shared_ptr<void> pin(ByteSpan memory) = 0;
  /// Returns once all copies that were started have arrived.
  virtual void wait() = 0;
};

/// A tensor in an accelerator's memory. read() blocks; the saver uses start_copy() instead.
class DeviceSource : public Source {
 public:
  DeviceSource(std::shared_ptr<Device> device, std::uint64_t size) : Source(size), device_(std::move(device)) {}

  Device& device() const { return *device_; }
  Access access() const override { return Access::kLargeBlocks; }
  /// `out` must stay valid until device().wait() has returned.
  virtual void start_copy(ByteSpan out) const = 0;

 private:
  std::shared_ptr<Device> device_;
};

}  // namespace tensorkeep
