/* How a process learns that no other uses a block of its memory any more. The users hold shared
 * locks on an empty file of the owner's, which the kernel also drops if they die. */
#ifndef FM_EXCHANGE_LEASE_H
#define FM_EXCHANGE_LEASE_H

#include "core/base.h"

FM_BEGIN_C

typedef struct fm_lease {
  int64_t descriptor; /* the owner's; negative if it could not be made */
  uint64_t inode;
} fm_lease;

fm_lease fm_offer_lease(void);

/* Returns a descriptor, or -1 if the offer has ended or is out of reach. */
int fm_take_lease(uint64_t process, fm_lease lease);
void fm_return_lease(int descriptor);

/* Ends the offer, unless someone holds a lease. */
bool fm_end_lease(fm_lease lease);

FM_END_C

#endif
