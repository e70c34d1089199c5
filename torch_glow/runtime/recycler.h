#pragma once

namespace glow {

struct SpareBlocks;

// While one exists, the small blocks that its thread deletes are kept for the next `new` of the
// same size, and a few megabytes of them pass to the next recycler. Planning makes and drops some
// 100,000 short vectors, and spends half its time in malloc without this. The blocks are the
// ordinary operator new's, so they may outlive the recycler and be deleted anywhere.
class Recycler {
 public:
  Recycler();
  Recycler(const Recycler&) = delete;
  Recycler& operator=(const Recycler&) = delete;
  ~Recycler();

 private:
  SpareBlocks* outer_;
};

}  // namespace glow
