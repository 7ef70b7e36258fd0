/* All that a test needs. */
#ifndef HARNESS_H
#define HARNESS_H

#include "call.h"
#include "compare.h"
#include "random.h"
#include "scope.h"
#include "tensor.h"
#include "test.h"

#include <math.h>

#endif
